"""An HTTP server with OpenAI's interface. It needs the `serve` extra."""
