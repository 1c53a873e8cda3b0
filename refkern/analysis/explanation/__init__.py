"""An op's semantics, from what its adapters declare; and the derivation of one output element."""
