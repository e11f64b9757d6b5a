"""Dependences, lower bounds on traffic, and the models and the simulator that are held to them."""
