"""What server and clients share: wire types, receipts, signing and errors. No torch."""
