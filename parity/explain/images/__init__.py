"""Finding what an engine has done to an image, by doing it to the reference."""
