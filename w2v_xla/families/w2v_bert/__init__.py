"""w2v-BERT 2.0: filterbanks, and a stack of conformer layers."""
