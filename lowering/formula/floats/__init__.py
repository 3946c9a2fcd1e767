"""Float terms as sums and products, their ranges, and proofs of identities between them."""
