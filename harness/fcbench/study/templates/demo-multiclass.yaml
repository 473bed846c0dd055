# A simulated cohort of controls and two types of patient. Five edges are changed in both types,
# three of them in opposite directions. Five others oscillate, more orderly in type-b.
name: demo-multiclass

datasets:
  - name: simulated
    simulate: {target: multiclass, n_people: 90}

methods:
  - pearson
  - tangent
  - fourier-2d2pca
  - central-moments

cv: {folds: 5, repeats: 4}
