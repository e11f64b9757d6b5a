"""An HTTP server with OpenAI's interface. Only `app` and `listen` need FastAPI and uvicorn."""
