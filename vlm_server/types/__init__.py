"""The records that cross folders."""
