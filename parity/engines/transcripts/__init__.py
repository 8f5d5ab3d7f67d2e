"""What was sent to an engine and what came back, in the form of OpenAI's chat and completions routes."""
