# For the emulated guest, which gets its images ready-made and has one slow processor.
x-rare: &rare {timeout: 300s, start_period: 3600s, start_interval: 90s, interval: 3600s}
x-sooner: &sooner {<<: *rare, start_interval: 30s}

services:
  connectivity: {healthcheck: *sooner, build: !reset null}
  features-static: {healthcheck: *rare}
  features-fourier: {healthcheck: *rare}
  features-graph: {healthcheck: *rare}
  features-fuzzy: {healthcheck: *rare}
  features-dynamic: {healthcheck: *rare}
  classification: {healthcheck: *sooner, build: !reset null}
  mlflow: {healthcheck: *sooner, build: !reset null}
  postgres: {healthcheck: *sooner}
