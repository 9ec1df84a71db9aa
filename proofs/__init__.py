"""Long runs against real faults. Each is `python -m proofs.NAME [SIZE]`; 1 means a violation."""
