from fastfusion.cli import main

main()
