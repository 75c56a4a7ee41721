"""From the URL in a part to pixels."""
