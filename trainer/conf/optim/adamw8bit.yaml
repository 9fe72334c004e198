name: adamw8bit
