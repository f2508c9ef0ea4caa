# The built-in flows for Prefect's own tools. In this folder, with the pool "stepsafe" on the server:
#
#   prefect deploy --all
#
# This format cannot describe the automations that restart a run within a minute. Any `stepsafe deploy` installs them
# for every run tagged "stepsafe". Until then, the rescue flow alone brings runs back, every five minutes.
name: stepsafe

# stepsafe is installed on the workers, so there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  recovered: &recovered
    tags: [stepsafe]
    work_pool:
      name: stepsafe
      job_variables:
        env: {PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"}

deployments:
  - name: cifar
    <<: *recovered
    entrypoint: stepsafe.flows.generate.generate
    parameters:
      job:
        name: cifar
        store: ~/stepsafe-runs  # on more than one machine, a URL that all of them reach
        model: google/ddpm-cifar10-32
        scheduler: DPMSolverMultistepScheduler
        steps: 25
        count: 8
        batch_size: 4

  - name: nightly
    <<: *recovered
    entrypoint: stepsafe.flows.train.train
    schedules: [{cron: 0 22 * * *, timezone: UTC, active: false}]
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    parameters:
      job:
        name: nightly
        store: ~/stepsafe-runs
        recipe: diffusion
        parameters: {data: ~/images, total_steps: 100000}
        budget: {stop_at: "07:00 UTC"}

  - name: stepsafe
    entrypoint: stepsafe.deployments.rescue.rescue
    work_pool: {name: stepsafe}
    schedules: [{interval: 300}]
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    parameters: {pool: stepsafe, overdue_seconds: 180, pending_seconds: 300}
