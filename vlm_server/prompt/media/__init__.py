"""Fetches the images, videos and PDFs in a request, and decodes them to pixels."""
