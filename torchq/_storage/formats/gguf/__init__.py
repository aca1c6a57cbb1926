"""llama.cpp's format. Only this package imports `gguf`."""
