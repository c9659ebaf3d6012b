belief network "Lawn"
node rain {
  type : discrete [ 2 ] = { "yes", "no" };
}
node season {
  name : "Season; of the {year}";
  type : discrete [ 3 ] = { "spring", "summer", "winter" };
  position = (10, 20);
}
node grass {
  type : discrete [ 2 ] = { "wet", "dry" };
}
probability ( rain ) {
   0.2, 0.8;
}
probability ( season ) {
   0.5, 0.3, 2e-1;
}
probability ( grass | season, rain ) {
  (0, 0) : 0.9, 0.1;
  (1, 0) : 0.7, 0.3; // The first parent varies fastest.
  (2, 0) : 0.95, 0.05;
  (0, 1) : 0.3, 0.7;
  (1, 1) : 0.1, 0.9;
  default : 0.4, 0.6;
}
