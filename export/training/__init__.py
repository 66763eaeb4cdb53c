"""Training a backbone that arrives on site already robust."""
