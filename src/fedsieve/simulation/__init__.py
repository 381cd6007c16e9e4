"""The simulator: one more host of `Defense`, with clients, attackers and a score card."""
