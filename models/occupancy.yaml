title: Site occupancy
description: >-
  Twenty sites were each visited four times, and a species was seen on some visits (simulated data). A site with no
  detection may be empty, or occupied and missed every time. How many of the sites are occupied?
data:
  - {detections: 0}
  - {detections: 0}
  - {detections: 0}
  - {detections: 1}
  - {detections: 2}
  - {detections: 2}
  - {detections: 2}
  - {detections: 1}
  - {detections: 0}
  - {detections: 1}
  - {detections: 1}
  - {detections: 1}
  - {detections: 0}
  - {detections: 0}
  - {detections: 0}
  - {detections: 0}
  - {detections: 1}
  - {detections: 0}
  - {detections: 1}
  - {detections: 0}
variables:
  occupancy_rate:
    dist: Beta(alpha=1, beta=1)
  detection_rate:
    dist: Beta(alpha=1, beta=1)
  occupied:
    per: row
    dist: Bernoulli(p=occupancy_rate)
  detections:
    per: row
    dist: Binomial(n=4, p=occupied * detection_rate)
  occupied_sites:
    is: sum(occupied)
ask: [occupancy_rate, detection_rate, occupied_sites]
