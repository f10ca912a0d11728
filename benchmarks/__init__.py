"""Fine-tuning steps of real models, timed beside their peers: `python -m benchmarks --help`."""
