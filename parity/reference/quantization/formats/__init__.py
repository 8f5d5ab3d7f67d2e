"""The quantized formats that are folders of safetensors. Start at `folder.py`."""
