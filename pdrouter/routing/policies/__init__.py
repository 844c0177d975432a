"""The rules that choose among the candidates."""
