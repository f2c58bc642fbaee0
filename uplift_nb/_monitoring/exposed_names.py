"""The metrics that a worker serves. They are public: dashboards and alerts are built on them."""

INFO = "uplift_nb_worker_info"
STEPS = "uplift_nb_steps_total"
STEP = "uplift_nb_step_seconds"
PARTS = "uplift_nb_step_part_seconds"
STAGE = "uplift_nb_slowest_stage_seconds"
RATE = "uplift_nb_examples_per_second"
AGE = "uplift_nb_last_step_age_seconds"
