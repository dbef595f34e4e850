"""What all dialects share between a parsed request and the engine."""
