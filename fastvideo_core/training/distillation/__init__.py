"""What DMD2 and Self-Forcing share: a student learns from the gap between a teacher and a critic of its samples."""
