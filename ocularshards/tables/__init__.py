"""The tables that users bring: labels, landmarks, pairs and lists."""
