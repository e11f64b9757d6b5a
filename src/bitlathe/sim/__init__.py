"""Simulators that check the models. They share no arithmetic with them."""
