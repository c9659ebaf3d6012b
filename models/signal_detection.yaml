title: Signal detection
description: >-
  An observer answers yes or no on 100 trials with a signal and 100 with noise alone (simulated data). Equal-variance
  signal detection theory separates the sensitivity from the criterion, which is positive for a bias toward no.
variables:
  sensitivity:
    dist: Normal(mu=0, tau=0.5)
  criterion:
    dist: Normal(mu=0, tau=2)
  hits:
    dist: Binomial(n=100, p=Phi(sensitivity / 2 - criterion))
  false_alarms:
    dist: Binomial(n=100, p=Phi(-sensitivity / 2 - criterion))
  favours_no:
    is: criterion > 0
observe: {hits: 60, false_alarms: 13}
