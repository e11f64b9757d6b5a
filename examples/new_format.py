import bitlathe as bl

bell = bl.Table([-1, -0.72, -0.54, -0.4, -0.29, -0.19, -0.09, 0, 0.09, 0.19, 0.29, 0.41, 0.55, 0.74, 0.95])
llm = bl.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", weights=bl.Format(bell, group=32))
print(llm.chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=16).text)
