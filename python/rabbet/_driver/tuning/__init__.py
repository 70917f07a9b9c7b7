"""Tuning: choosing schedules by measuring them, and the file that keeps the choices."""
