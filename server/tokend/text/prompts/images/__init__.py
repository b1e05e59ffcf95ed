"""Chats with images. An image's ids follow from its size, so no pixel is decoded. Start at chat_images.py."""
