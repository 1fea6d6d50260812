"""Before a run trusts a compiler or a hand-written kernel, it compares it with the plain form on its own device."""
