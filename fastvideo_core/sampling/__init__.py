"""From noise to latents: schedules, a teacher's ODE solvers, and the samplers of models and of students."""
