"""Which of 50,000 simulated variants move a trait, given age, sex and ancestry?"""

import numpy as np
import pandas as pd

import gpureg

rng = np.random.default_rng(0)
n_people, causal = 600, [11, 20_002, 47_003]
dosage = rng.binomial(2, rng.uniform(0.1, 0.5, (50_000, 1)), (50_000, n_people)).astype(np.float32)
covariates = pd.DataFrame(rng.normal(size=(n_people, 10))).add_prefix("pc")
covariates["age"], covariates["sex"] = rng.uniform(20, 80, n_people), rng.integers(0, 2, n_people)
trait = 0.6 * dosage[causal].sum(0) + 0.05 * covariates.age + covariates.pc0 + rng.normal(size=n_people)
dosage[rng.random(dosage.shape, np.float32) < 0.01] = np.nan  # failed calls

scan = gpureg.fit(dosage[..., None], trait, covariates=covariates, cov="classical")
table = scan.tidy(adjust="fdr_bh").rename(columns={"axis_0": "variant"})
table["minus_log10_p"] = -scan.log_pvalue[:, 0] / np.log(10)
print(scan)
print(table.query("pvalue_adjusted < 0.05").drop(columns="term").to_string(index=False))
