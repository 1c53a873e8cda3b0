"""The tables of TFLite cases. Every module has a list CASES, and every op is in one."""
