"""TFLite: its reader, writer, rounding profiles and adapters."""
