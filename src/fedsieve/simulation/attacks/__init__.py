"""An attack is a trigger (what is changed), a method (how it is trained) and a schedule (who and when)."""
