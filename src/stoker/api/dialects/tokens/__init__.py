"""vLLM's own routes, which speak in token ids: render, generate, derender and scoring."""
