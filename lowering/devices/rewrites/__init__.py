"""Other spellings of an op, for a device that declines it but takes the parts."""
