"""Each family's image geometry and vision encoder, and the parts that they share."""
