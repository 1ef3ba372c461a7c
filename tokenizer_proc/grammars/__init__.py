"""The languages that constrain an answer: Lark, which llguidance reads, and GBNF and JSON schemas."""
