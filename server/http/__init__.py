"""Routes, and what every request passes before it reaches one."""
