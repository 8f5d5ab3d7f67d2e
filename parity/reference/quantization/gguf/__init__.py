"""llama.cpp's GGUF format. Start at `weights.py`."""
