"""Makes a plan: measures and fuses modules in a short-lived process, and runs the passes."""
