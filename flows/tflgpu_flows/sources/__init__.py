"""Where models come from: files, folders, archives, URLs, wheels and Hugging Face."""
