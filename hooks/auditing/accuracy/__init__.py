"""How far a result may be from its float64 replay, and how far it is."""
