"""The records that cross floors."""
