import bitlathe as bl


def level(window):
    mixed = window * 0x9E3779B1  # The sum of four random fields is nearly normal.
    return sum(mixed >> shift & 31 for shift in (6, 13, 20, 27)) - 62


trellis = bl.Trellis(bl.Function(level, bits=8), bits=4)  # 4 bits a weight, seen through a window of 8.
llm = bl.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", weights=bl.Format(trellis, rotation=128), method="nearest")
print(llm.chat([{"role": "user", "content": "What is the capital of France?"}], max_tokens=16).text)
