title: Radon in houses
description: >-
  A multilevel regression on simulated data. Each row is one house, measured in the basement (floor 0) or above it.
  A county's level depends on the uranium in its soil, a predictor that is constant within the county.
data:
  - {county: A, uranium: 0.92, floor: 0, log_radon: 1.31}
  - {county: A, uranium: 0.92, floor: 1, log_radon: 0.85}
  - {county: A, uranium: 0.92, floor: 0, log_radon: 1.44}
  - {county: A, uranium: 0.92, floor: 0, log_radon: 2.86}
  - {county: A, uranium: 0.92, floor: 0, log_radon: 1.39}
  - {county: A, uranium: 0.92, floor: 0, log_radon: 1.27}
  - {county: B, uranium: -0.47, floor: 1, log_radon: 0.30}
  - {county: B, uranium: -0.47, floor: 0, log_radon: 0.91}
  - {county: C, uranium: 0.01, floor: 1, log_radon: 0.91}
  - {county: C, uranium: 0.01, floor: 0, log_radon: 1.93}
  - {county: C, uranium: 0.01, floor: 0, log_radon: 1.61}
  - {county: C, uranium: 0.01, floor: 1, log_radon: 1.52}
  - {county: D, uranium: -0.4, floor: 0, log_radon: 1.29}
  - {county: E, uranium: 0.04, floor: 0, log_radon: 1.97}
  - {county: E, uranium: 0.04, floor: 1, log_radon: 0.29}
  - {county: E, uranium: 0.04, floor: 0, log_radon: 1.84}
  - {county: E, uranium: 0.04, floor: 0, log_radon: 1.13}
  - {county: E, uranium: 0.04, floor: 0, log_radon: 1.54}
  - {county: F, uranium: 0.63, floor: 0, log_radon: 2.44}
  - {county: F, uranium: 0.63, floor: 1, log_radon: 1.02}
  - {county: F, uranium: 0.63, floor: 1, log_radon: 1.62}
  - {county: G, uranium: -0.1, floor: 0, log_radon: 0.18}
  - {county: G, uranium: -0.1, floor: 1, log_radon: 0.77}
  - {county: H, uranium: -0.74, floor: 0, log_radon: 1.20}
  - {county: H, uranium: -0.74, floor: 1, log_radon: -0.07}
  - {county: H, uranium: -0.74, floor: 1, log_radon: 0.76}
  - {county: H, uranium: -0.74, floor: 0, log_radon: 0.49}
variables:
  intercept:
    dist: Normal(mu=0, sigma=5)
  uranium_effect:
    dist: Normal(mu=0, sigma=2)
  floor_effect:
    dist: Normal(mu=0, sigma=2)
  county_sd:
    dist: HalfNormal(sigma=0.5)
  house_sd:
    dist: HalfNormal(sigma=1)
  level:
    per: county
    dist: Normal(mu=intercept + uranium_effect * uranium, sigma=county_sd)
  log_radon:
    per: row
    dist: Normal(mu=level + floor_effect * floor, sigma=house_sd)
  difference:
    is: level[A] - level[B]
ask: [uranium_effect, floor_effect, county_sd, house_sd, difference]
