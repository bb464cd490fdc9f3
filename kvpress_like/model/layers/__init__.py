"""How each layer attends and what it carries: its shape, RoPE, latents and recurrent state."""
