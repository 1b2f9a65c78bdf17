"""The learned method: a stacked ensemble of learned metrics, boosted trees and a GAM."""
