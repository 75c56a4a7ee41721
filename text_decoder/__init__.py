"""Each family's text decoder, and the blocks that the decoders are built from."""
