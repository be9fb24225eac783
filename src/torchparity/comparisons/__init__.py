"""How a back end's answers are judged. Each comparison gives conclusions."""
